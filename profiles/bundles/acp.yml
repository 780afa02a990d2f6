# The Agent Client Protocol on standard input and output. See docs/acp.md.
- insert:
    - id: acp
      name: acp
- id: hmr
  disabled: false
