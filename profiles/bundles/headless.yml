# One task from the command line. `troupe resume` runs on this bundle too.
- insert:
    - id: headless-runner
      name: headless
