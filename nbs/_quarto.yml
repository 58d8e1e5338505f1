# scripts/build_docs.py turns every notebook into Markdown before Quarto reads it, so the pages here end in .md.
project:
  type: website
  output-dir: _docs

format:
  html:
    theme: default
    css: site.css
    include-after-body: _search.html
    toc: true
    code-overflow: scroll
    grid:
      body-width: 1000px

website:
  title: lineae
  search: true
  page-navigation: true
  sidebar:
    style: docked
    collapse-level: 1
    contents:
      - index.md
      - section: Tutorials
        contents: tutorials/*
      - section: Manual
        contents: manual/*.md
      - section: API reference
        contents: manual/reference/*
      - text: "---"
      - section: Core
        contents: core/*
      - section: Images and video
        contents: io/*
      - section: Geometry
        contents: geometry/*
      - section: Lines and the package
        contents: /[0-9]*.md
      - section: Models
        contents: models/*
      - section: Weights
        contents: weights/*
      - section: Data
        contents: data/**
      - section: Runtime
        contents: runtime/**
      - section: Evaluation
        contents: evaluation/*
      - section: Deployment
        contents: deployment/*
      - section: Training
        contents: training/*
      - section: Flow
        contents: flow/*
      - section: Study
        contents: study/*
      - section: Widgets
        contents: widgets/*
      - section: Command
        contents: cli/*
