site_name: tokencut-rt
site_description: Find and segment objects with no labels, in real time
site_dir: build/site
strict: true
use_directory_urls: false  # the site can be read from files, with no server
hooks: [docs/mkdocs_hooks.py]
exclude_docs: |
  *.py
  __pycache__/
watch: [tokencut_rt]

theme:
  name: readthedocs
  highlightjs: false  # it would be loaded from a CDN; Pygments highlights at build time

extra_css: [site.css]

validation:
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # the package is parsed, never imported
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_", "^__call__$", "!^from_.*detections$"]
            members_order: source
            merge_init_into_class: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            heading_level: 3

nav:
  - index.md
  - tutorial.md
  - Usage:
      - api.md
      - commands.md
      - input.md
      - cameras.md
  - Features:
      - prompts.md
      - recognition.md
      - video.md
      - tracking.md
      - fixed-cameras.md
      - preview.md
      - depth.md
      - robots.md
      - labelling.md
  - Methods:
      - methods.md
      - detector.md
      - models.md
  - Deployment:
      - hardware.md
      - gpu.md
      - deploy.md
  - Reference:
      - reference.md
      - benchmarks.md
      - glossary.md
      - architecture.md
