"""The parts that know about pytest: its options, its collection and its terminal."""
