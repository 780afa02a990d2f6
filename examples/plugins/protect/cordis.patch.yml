- insert:
    - id: protect
      name: ./protect.py
      config:
        directory: migrations
