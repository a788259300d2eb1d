group: Adapters
depends_on: [image-build]
steps:
- label: Adapter loading
  key: loading
  device: h200_18gb
  timeout_in_minutes: 30
  source_file_dependencies: ["!engine/adapters/docs/", engine/adapters/]
  commands:
  - pip install -e ./extras/dummy
  - pytest -v adapters -k "not merge"
  mirror:
    amd:
      device: mi300_2
      timeout_in_minutes: 45
      source_file_dependencies: [engine/rocm.py]
    other_build: {}

- label: Adapter merging
  key: merging
  num_devices: 2
  optional: true
  working_dir: /vllm-workspace
  colour: green
  source_file_dependencies: [engine/merge.py]
  commands:
  - pytest tests/adapters -k merge
  mirror:
    amd:
      device: mi300_2
      commands:
      - pytest tests/adapters -k "merge and not fused"

- label: Across hosts
  key: hosts
  device: h100
  num_devices: 2
  num_nodes: 2
  source_file_dependencies: [engine/net]
  commands:
  - ./run_ranks.sh
