site_name: imr_fast
site_description: A fast PyTorch engine for looped reasoning models
site_dir: build/site
use_directory_urls: false # so that the site also opens from disk
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - tables
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences

hooks: [tools/site_hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 2
            show_root_heading: true
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            members_order: source

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - The method: method.md
  - Guides:
      - Your own model: own-model.md
      - Commands: commands.md
      - Training: training.md
      - Evaluation: evaluation.md
      - Data: data.md
      - Language models: language-models.md
      - The Python interface: python.md
      - Small models: models.md
      - Moving from upstream: upstream.md
      - Reproducing the paper: reproducing.md
      - CUDA graphs: graphs.md
      - Kernels: kernels.md
  - Results:
      - Measured figures: benchmarks.md
      - Replication: replication.md
  - Reference:
      - Python names: reference/python.md
      - Flags and settings: reference/commands.md
      - Stored files: formats.md
      - Changelog: CHANGELOG.md
  - Contributing: CONTRIBUTING.md
