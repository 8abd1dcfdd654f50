site_name: chunkify
site_description: Augmented training patches from compressed, standard Zarr
strict: true
use_directory_urls: false
hooks: [scripts/site_pages.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, src]

theme:
  name: material
  font: false # The site asks no other server for anything.
  features: [content.code.copy, navigation.sections, search.highlight]
extra_css: [wide.css]

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - concepts.md
  - Your data: [scans.md, nnunet.md, maps.md, dates.md, photographs.md, arrays.md]
  - Tasks: [loading.md, augmentation.md, prediction.md, clusters.md, updating.md, frameworks.md]
  - Reference:
      - reference/errors.md
      - reference/formats.md
      - reference/converting.md
      - reference/loading.md
      - reference/augmentation.md
      - reference/prediction.md
      - reference/storage.md
      - reference/limits.md
      - commands.md
      - python.md
      - format.md
      - performance.md
      - CHANGELOG.md
  - Inside: [architecture.md, CONTRIBUTING.md]
not_in_nav: |
  /examples/
  /configs/
  /LICENSE.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            extensions: [scripts/site_docstrings.py]
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            show_signature_annotations: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
