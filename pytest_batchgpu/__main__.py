import sys

from pytest_batchgpu.cli import main

sys.exit(main())
