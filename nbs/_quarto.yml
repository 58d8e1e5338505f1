project:
  type: website
  output-dir: _docs

format:
  html:
    theme: default
    toc: true
    code-overflow: wrap
    grid:
      body-width: 950px

website:
  title: lineae
  search: true
  page-navigation: true
  sidebar:
    style: docked
    collapse-level: 1
    contents:
      - index.ipynb
      - section: Tutorials
        contents: tutorials/*
      - section: Manual
        contents: manual/*
      - section: Widgets
        contents: widgets/*
      - section: Basics
        contents: /[0-9]*.ipynb
      - section: Models
        contents: models/*
      - section: Weights
        contents: weights/*
      - section: Data
        contents: data/*
      - section: Runtime
        contents: runtime/*
      - section: Flow
        contents: flow/*
      - section: Training
        contents: training/*
      - section: Study
        contents: study/*
      - section: Command
        contents: cli/*
