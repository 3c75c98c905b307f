# The manual as a site. "Checks" in docs/layout.md says how to build it.
site_name: jaxlinreg
site_description: Gaussian processes and Bayesian linear regression in JAX, for active learning and Bayesian optimisation
use_directory_urls: false  # so that the pages also open from the disk
watch: [README.md, CHANGELOG.md, examples, jaxlinreg]
exclude_docs: mkdocs/*.py

# This hook makes paths start at the repository's root, in the nav too.
hooks: [docs/mkdocs/repository.py]
nav:
  - Home: README.md
  - Start:
      - docs/guide.md
      - docs/gallery.md
      - docs/coming-from.md
  - Recipes:
      - docs/suggest.md
      - docs/fit.md
      - docs/command-line.md
  - Parts:
      - docs/models.md
      - docs/selection.md
      - docs/design.md
      - docs/research.md
      - docs/extending.md
  - In depth:
      - docs/scale.md
      - docs/precision.md
      - docs/files.md
      - docs/methods.md
      - docs/benchmarks.md
  - Reference:
      - docs/api.md
      - docs/reference/jaxlinreg.md
      - docs/reference/kernels.md
      - docs/reference/basis.md
      - docs/reference/criteria.md
      - docs/reference/design.md
      - docs/reference/diagnostics.md
      - docs/reference/tables.md
      - docs/reference/stream.md
      - docs/reference/gaussian.md
      - docs/reference/plot.md
      - docs/reference/sklearn.md
      - docs/reference/optuna.md
  - Project:
      - CHANGELOG.md
      - docs/layout.md

# A strict build fails on each of these.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The theme's fonts would come from the network.
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [mkdocs/style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/mkdocs/docstrings.py]
            filters: ["!^_", "^__call__$"]
            docstring_section_style: list
            heading_level: 3
            line_length: 1000  # The stylesheet wraps signatures.
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true
