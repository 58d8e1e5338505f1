project:
  output-dir: _docs

website:
  title: "lineae"
  site-url: ""
  description: "A fast line-segment detector: a picture in, scored segments out"
  repo-branch: main
  repo-url: ""
