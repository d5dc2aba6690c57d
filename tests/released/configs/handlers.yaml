# Four hand-written handlers, replaced so that their callers change only the URL: POST /models/NAME.
# Put your own repositories in place of your-org/...; docs/migrating.md lists the deliberate differences.
proxy_location: HeadOnly  # a connection through a worker's proxy would be lost with that worker
http_options:
  host: 0.0.0.0  # set MODELYARD_API_KEY on every node
  port: 8000

applications:
  - name: modelyard
    import_path: deployments.app:build
    args:
      device: cuda
      ingress:
        cors_origins: ["*"]  # as the DSP server did
      models:
        # {"prompt", "kwargs"} -> {"prompt", "choices": [{"text"}], "latency"}
        dsp:
          family: seq2seq
          source: google/flan-t5-base
          defaults: {max_new_tokens: 150, do_sample: false}
          compat: {reply: choices}

        # {"inputs" or "prompt", with options at the top level} -> [{"generated_text"}]
        coder:
          family: causal
          source: your-org/deepseek-coder
          defaults: {max_new_tokens: 256, do_sample: true, temperature: 1, top_p: 0.95, top_k: 50}

        # {"inputs", "parameters"} -> {"generated_text"}
        sinhala:
          family: causal
          source: your-org/sinhala-llama
          tokenizer: your-org/sinhala-tokenizer
          defaults:
            {max_new_tokens: 400, do_sample: true, temperature: 0.7, top_p: 0.9, top_k: 50, repetition_penalty: 1.1}
          compat: {reply: object, strip: true, truncate: 1024, truncation_side: right}

        # {"inputs": a string or messages, "tools", "parameters"} -> [{"generated_text"}], tool calls left as text
        qwen:
          family: vision
          source: your-org/qwen3.5-tools
          defaults: {max_new_tokens: 1024, do_sample: false, temperature: 0.7, top_p: 0.9, top_k: 50}
