- insert:
    - id: llm
      name: llm
    - id: llm-deepseek
      name: llm-deepseek-api-key
    - id: llm-pi-ai
      name: llm-pi-ai
    - id: llm-retry
      name: llm-retry
