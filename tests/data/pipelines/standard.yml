env:
  PYTHON_VERSION: 3.10

container: &container
  plugins:
    - docker#v5.12.0:
        image: registry.example.invalid/engine:$BUILDKITE_COMMIT
        propagate-environment: true

steps:
  - label: ":docker: Image"
    key: image
    command: docker build -t engine:$BUILDKITE_COMMIT .
    agents: {queue: builders}

  - label: Lint
    key: lint
    command: python -m compileall -q tests
    agents: {queue: cpu}

  - wait

  - group: Größe and speed
    key: gpu-tests
    if: build.branch != "docs"
    steps:
      - <<: *container
        label: Kernels %N
        key: kernels
        parallelism: 2
        timeout_in_minutes: 20
        agents: {queue: h100-x2, zone: west}
        command: pytest -q tests/kernels --shard-id=$$BUILDKITE_PARALLEL_JOB --num-shards=$$BUILDKITE_PARALLEL_JOB_COUNT

      - <<: *container
        label: Serving
        timeout_in_minutes: 15
        soft_fail: true
        agents: {queue: gpu_1_queue}
        commands:
          - export MODE=eager
          - cd tests
          - pytest -v serving -m "not slow"
          - MODE=graph python -m pytest serving/test_chat.py::test_reply

  - block: Release?
    key: release

  - label: Publish
    command: ./publish.sh
    agents: {queue: builders}
