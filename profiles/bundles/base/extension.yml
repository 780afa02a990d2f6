# Plugins without recompiling. Long-running profiles enable `hmr`.
- insert:
    - id: hmr
      name: hmr
      disabled: true
    - id: project-plugins
      name: project-plugins
