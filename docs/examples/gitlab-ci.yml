gpu-gate:
  tags: [gpu]
  timeout: 1h
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  script:
    - pip install -r requirements.txt # with pytest-batchgpu and its vllm extra
    - >-
      pytest --gpu-stage=3 --gpu-config=batchgpu.toml --gpu-out=gpu-run --junitxml=junit.xml
      --gpu-set time_budget=50m
  artifacts:
    when: always
    paths: [gpu-run]
    reports:
      junit: junit.xml
