site_name: skillq
site_description: Run the skills of LLM agents as jobs, each in a fresh sandbox.
use_directory_urls: false  # The built site also works from a directory, without a web server.

theme:
  name: material
  font: false  # The default fonts load from another origin.
  features: [navigation.sections, content.code.copy]

extra_css: [site.css]
hooks: [docs/hooks/site_pages.py]
exclude_docs: hooks/
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

# `mkdocs build --strict` fails on each of these.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Skills:
      - Defining skills: skills.md
      - existing-skills.md
      - authoring.md
      - starters.md
      - workflows.md
      - versions.md
      - sandbox.md
  - Running jobs:
      - jobs.md
      - files.md
      - traces.md
      - search.md
      - learning.md
      - http.md
      - integrations.md
  - Operating a cluster:
      - operations.md
      - console.md
      - monitoring.md
      - production.md
      - guarantees.md
      - performance.md
  - Reference:
      - reference/python.md
      - reference/command-line.md
      - reference/configuration.md
      - reference/error-codes.md
  - Project:
      - design.md
      - contributing.md
      - changelog.md
