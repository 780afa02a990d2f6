- insert:
    - id: session
      name: session
    - id: session-persistence-jsonl
      name: session-persistence-jsonl
    - id: session-title
      name: session-title
