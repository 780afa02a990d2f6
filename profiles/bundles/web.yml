# The web app and its HTTP API. See docs/web.md.
- insert:
    - id: webserver
      name: host-webserver
- id: tool-ask-user
  disabled: false
- id: hmr
  disabled: false
