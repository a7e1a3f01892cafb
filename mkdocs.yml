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

# The hook adds the README as the first page, and the reference as the last section.
nav:
  - index.md
  - Training:
      - trainer.md
      - configuration.md
      - config-files.md
      - data.md
      - callbacks.md
      - weights.md
      - optimizers.md
      - ema.md
      - freezing.md
      - lbfgs.md
      - precision.md
      - pretrained.md
      - scientific-models.md
      - logging.md
      - gan.md
      - lightning.md
  - Many workers:
      - strategies.md
      - features.md
      - same-result.md
      - bitwise.md
      - checkpoints.md
      - remote-storage.md
      - checkpoint-format.md
      - faults.md
      - restarts.md
      - process.md
      - slurm.md
      - containers.md
  - The command:
      - cli.md
      - verify.md
      - plan.md
      - scaling.md
      - report.md
  - The project:
      - performance.md
      - from-itwinai.md
      - architecture.md
      - testing.md
