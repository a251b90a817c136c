site_name: optax_clip
site_description: Gradient clipping for JAX that also tells you how the run went.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
nav:
  - Start:
      - A first run: index.md
      - Choosing a limit and a clipper: choosing.md
  - How-to guides:
      - Reading the report: monitoring.md
      - The command: command.md
      - Recovering a run: recovering.md
      - Switching: migration.md
      - In your trainer: trainers.md
      - Several devices: devices.md
      - Masks and AGC: masks.md
      - Scanned models: stacks.md
      - Skipping bad steps: guard.md
      - Per-example clipping: per_example.md
      - Your own rule: rules.md
      - NFNet: nfnet.md
  - Reference:
      - API: api.md
      - Guarantees and edge cases: reference/guarantees.md
      - Performance: reference/performance.md
      - The report's rules: reference/report.md
      - The guard's rules: reference/guard.md
      - Metrics: reference/metrics.md
      - Files that the command reads: reference/files.md
      - Masks, units and stacks: reference/masks.md
      - Sharding: reference/devices.md
      - Migration: reference/migration.md
      - The optimizer's state: reference/state.md
      - Per-example clipping: reference/per_example.md
      - The NFNet example: reference/nfnet.md
      - Studies:
          - Clippers compared: results/choosing.md
          - Runs that fail: results/verdicts.md
          - Public runs replayed: results/replay.md
          - AGC on an NFNet: results/ablation.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            heading_level: 3
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
