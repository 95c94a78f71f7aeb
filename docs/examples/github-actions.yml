name: GPU gate
on: pull_request
permissions:
  contents: read
jobs:
  gate:
    # A runner of your own executes the pull request's code. Keep it from untrusted forks.
    runs-on: [self-hosted, linux]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: pip install -r requirements.txt # with pytest-batchgpu and its vllm extra
      - run: >-
          pytest --gpu-stage=3 --gpu-config=batchgpu.toml --gpu-out=gpu-run
          --gpu-set time_budget=50m
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-run
          path: gpu-run
