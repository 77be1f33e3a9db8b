# `make docs` links the pages, and the files that they point to, into build/manual with the repository's own layout.
# So the same relative links work in the site and in the plain Markdown.
site_name: shapetrace
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false  # the site opens from a folder, with no server
strict: true
exclude_docs: |
  __pycache__/
  /docs/*.py
  /tracer/views/page/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start here:
      - Overview: README.md
      - docs/getting-started.md
  - How to:
      - docs/finding-bugs.md
      - docs/sizes.md
      - docs/training.md
      - docs/planning.md
      - docs/viewer.md
      - docs/writing-a-patch.md
  - Reference:
      - docs/command.md
      - docs/api.md
      - docs/memory.md
      - docs/cuda.md
      - docs/json-format.md
      - docs/limits.md
      - CHANGELOG.md
  - How it works:
      - docs/architecture.md
      - docs/checks.md
      - docs/speed.md
      - CONTRIBUTING.md

theme:
  name: material
  font: false  # nothing is fetched from the network
  features: [navigation.sections, navigation.footer, content.code.copy]

extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/package]
          options:
            extensions: [docs/docstring_examples.py]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_"]
            members_order: source
            docstring_section_style: list
