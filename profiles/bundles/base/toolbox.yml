- insert:
    - id: attachment-local
      name: attachment-local
    - id: image-offload
      name: compaction-image-offload

    - id: web
      name: web
      config:
        searchProvider: deepseek-official
    - id: web-fetch-http
      name: web-fetch-http
    - id: web-search-deepseek
      name: web-search-deepseek
    - id: web-search-exa
      name: web-search-exa
      disabled: true
    - id: web-search-searxng
      name: web-search-searxng
      disabled: true
    - id: tool-web
      name: tool-web

    # Enable each of these pairs together.
    - id: terminal-bash
      name: terminal-bash
      disabled: true
    - id: tool-terminal
      name: tool-terminal
      disabled: true

    - id: lsp-stdio
      name: lsp-stdio
      disabled: true
    - id: tool-lsp
      name: tool-lsp
      disabled: true
