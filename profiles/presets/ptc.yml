# Every tool of the profile, called from JavaScript through `run_code`.
- id: tool-presentation
  name: agent-tool-presentation
  config:
    mode: ptc
- id: restrict-tools
  name: restrict-tools
  config:
    deny: [workflow]
