# JSON-RPC on standard input and output.
- insert:
    - id: sdk-jsonrpc-server
      name: sdk-jsonrpc-server
- id: hmr
  disabled: false
