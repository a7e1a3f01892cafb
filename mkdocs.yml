site_name: itw
strict: true
use_directory_urls: false # So that site/index.html opens without a server.
hooks: [scripts/mkdocs_pages.py]
watch: [README.md, itw]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [griffe_inherited_docstrings]
            filters: ["!^_", "^__init__$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

# The hook makes index.md from the README, and adds the API's pages to the Reference section.
nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - troubleshooting.md
      - Switching to itw:
          - from-lightning.md
          - from-accelerate.md
          - from-itwinai.md
      - Training:
          - data.md
          - callbacks.md
          - logging.md
          - optimizers.md
          - lbfgs.md
          - ema.md
          - freezing.md
          - weights.md
          - precision.md
      - Kinds of model:
          - pretrained.md
          - scientific-models.md
          - gan.md
          - lightning.md
      - Long runs and clusters:
          - layouts.md
          - checkpoints.md
          - remote-storage.md
          - slurm.md
          - restarts.md
          - containers.md
      - Checking and comparing:
          - verify.md
          - plan.md
          - scaling.md
          - sweep.md
          - report.md
  - Reference:
      - trainer.md
      - configuration.md
      - config-files.md
      - strategies.md
      - features.md
      - cli.md
      - checkpoint-format.md
      - process.md
  - Explanation:
      - concepts.md
      - same-result.md
      - bitwise.md
      - faults.md
      - performance.md
      - architecture.md
      - testing.md
