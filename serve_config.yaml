# Three small models that run on a laptop, and on GPUs where there are some.
# Start it with `modelyard serve` or `serve run serve_config.yaml`. docs/configuration.md describes every key.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: modelyard
    import_path: deployments.app:build
    args:
      default_model: chat
      models:
        t5:
          family: seq2seq
          source: google/flan-t5-base
        chat:
          family: causal
          source: ibm-granite/granite-4.0-350m
        vision:
          family: vision
          source: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
          # One tile for each picture instead of up to 17, so that an answer takes seconds on a CPU.
          processor: {size: {longest_edge: 512}}
