site_name: briskrl
site_description: Reinforcement learning for PyTorch at the simulator's own speed, with exact data
site_dir: build/site
use_directory_urls: false  # so that links also work when the pages are opened as files
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The theme would fetch its fonts from Google.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [style.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_", "!^can_pause$"]
            inherited_members: true
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - first-steps.md
  - Train on your environment:
      - environments.md
      - training.md
      - algorithms.md
      - torch-environments.md
      - runs.md
  - Make it learn:
      - troubleshooting.md
      - goals.md
  - Make it fast:
      - speed.md
      - jit.md
      - scaling.md
  - Change an algorithm:
      - changing.md
      - collecting.md
      - replay.md
      - returns.md
  - Fine-tune:
      - finetuning.md
  - Several agents:
      - agents.md
  - Ship it:
      - shipping.md
  - Reference:
      - Python API:
          - All names: reference/api.md
          - reference/api/training.md
          - reference/api/environments.md
          - reference/api/collecting.md
          - reference/api/replay.md
          - reference/api/algorithms.md
          - reference/api/returns.md
          - reference/api/losses.md
          - reference/api/networks.md
          - reference/api/compiling.md
          - reference/api/interop.md
      - reference/settings.md
      - reference/commands.md
      - glossary.md
      - performance.md
      - learning.md
      - migrating.md
      - limits.md
      - architecture.md
