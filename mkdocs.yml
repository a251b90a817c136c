site_name: optax_clip
site_description: Gradient clipping for JAX that is right at every precision and sharding.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
nav:
  - Start: index.md
  - Choosing a clipper: choosing.md
  - Masks and units: masks.md
  - Devices: devices.md
  - Monitoring: monitoring.md
  - Guarantees and edge cases: guarantees.md
  - Migration: migration.md
  - NFNet: nfnet.md
  - Performance: performance.md
  - API reference: api.md
not_in_nav: results/*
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
