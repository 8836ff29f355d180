site_name: mapjax
site_description: MAP estimates for Bayesian inverse problems on function spaces, in JAX
use_directory_urls: false # So that site/index.html opens without a server.
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The theme's fonts would come from another host.
  features: [content.code.copy, navigation.footer, toc.integrate]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_source: false

nav:
  - Start: index.md
  - notebooks.md
  - examples.md
  - Models:
      - priors.md
      - models.md
      - imaging.md
      - nonlinear.md
      - extending.md
      - conventions.md
  - Solves:
      - solving.md
      - differentiation.md
      - devices.md
  - Inference:
      - tuning.md
      - evidence.md
      - uncertainty.md
      - credible.md
  - Theory:
      - small-balls.md
      - modes.md
  - API:
      - api/mapjax.md
      - api/priors.md
      - api/operators.md
      - api/likelihoods.md
      - api/inference.md
      - api/small_ball.md
      - api/modes.md
      - api/transforms.md
      - api/plot.md
  - Reference:
      - benchmarks.md
      - architecture.md
