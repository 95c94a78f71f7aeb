import pytest


@pytest.fixture
def run(project):
    """``batchgpu run`` on a server, from in.jsonl to out.jsonl unless the options say otherwise."""

    def start(server, *options, env=None):
        files = ["--input=in.jsonl", "--output=out.jsonl"]
        return project.batchgpu("run", *files, f"--url={server.url}", *options, env=env)

    return start
