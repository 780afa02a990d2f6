# A conversation in the terminal: what bare `troupe` boots. See docs/terminal.md.
- insert:
    - id: terminal-ui
      name: terminal-ui
- id: tool-ask-user
  disabled: false
- id: hmr
  disabled: false
