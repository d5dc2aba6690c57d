# What commit 25d2135 offered, recorded by running observe.py on its code.

# The status and media type of the reply to a valid request.
routes:
  GET /openapi.json: 200 application/json
  HEAD /openapi.json: 200 application/json
  GET /docs/static/{file}: 200 text/javascript
  GET /docs: 200 text/html
  GET /docs/oauth2-redirect: 200 text/html
  POST /v1/chat/completions: 200 application/json
  POST /v1/completions: 200 application/json
  POST /v1/responses: 200 application/json
  GET /v1/models: 200 application/json
  GET /v1/models/{id}: 200 application/json
  POST /: 200 application/json
  POST /generate: 200 application/json
  POST /generate_stream: 200 text/event-stream
  POST /tokenize: 200 application/json
  GET /info: 200 application/json
  POST /predict: 200 application/json
  GET /health: 200 application/json
  POST /models/{name}/v1/chat/completions: 200 application/json
  POST /models/{name}/v1/completions: 200 application/json
  POST /models/{name}/v1/responses: 200 application/json
  GET /models/{name}/v1/models: 200 application/json
  GET /models/{name}/v1/models/{id}: 200 application/json
  POST /models/{name}: 200 application/json
  POST /models/{name}/generate: 200 application/json
  POST /models/{name}/generate_stream: 200 text/event-stream
  POST /models/{name}/tokenize: 200 application/json
  GET /models/{name}/info: 200 application/json
  GET /models/{name}/health: 200 application/json
  GET /ui: 200 text/html
  HEAD /ui: 200 text/html
  GET /ui/{file}: 200 text/javascript
  GET /ui/: '307'

request_fields:
  /v1/chat/completions: [bad_words_ids, begin_suppress_tokens, chat_template_kwargs, do_sample, early_stopping,
    encoder_no_repeat_ngram_size, encoder_repetition_penalty, eos_token_id, epsilon_cutoff, eta_cutoff,
    forced_bos_token_id, forced_eos_token_id, frequency_penalty, ignore_eos, length_penalty, logit_bias,
    logprobs, max_completion_tokens, max_length, max_new_tokens, max_tokens, messages, min_length, min_new_tokens,
    min_p, min_tokens, model, n, no_repeat_ngram_size, num_beams, parallel_tool_calls, presence_penalty,
    reasoning_effort, repetition_penalty, response_format, seed, stop, stop_sequences, stream, stream_options,
    suppress_tokens, temperature, tool_choice, tools, top_k, top_logprobs, top_p, typical_p]
  /v1/completions: [add_special_tokens, bad_words_ids, begin_suppress_tokens, do_sample, early_stopping,
    echo, encoder_no_repeat_ngram_size, encoder_repetition_penalty, eos_token_id, epsilon_cutoff, eta_cutoff,
    forced_bos_token_id, forced_eos_token_id, frequency_penalty, ignore_eos, length_penalty, logit_bias,
    logprobs, max_completion_tokens, max_length, max_new_tokens, max_tokens, min_length, min_new_tokens,
    min_p, min_tokens, model, n, no_repeat_ngram_size, num_beams, presence_penalty, prompt, repetition_penalty,
    response_format, seed, stop, stop_sequences, stream, stream_options, suppress_tokens, temperature,
    top_k, top_p, typical_p]
  /v1/responses: [bad_words_ids, begin_suppress_tokens, chat_template_kwargs, do_sample, early_stopping,
    encoder_no_repeat_ngram_size, encoder_repetition_penalty, eos_token_id, epsilon_cutoff, eta_cutoff,
    forced_bos_token_id, forced_eos_token_id, frequency_penalty, ignore_eos, include, input, instructions,
    length_penalty, logit_bias, max_completion_tokens, max_length, max_new_tokens, max_output_tokens,
    max_tokens, min_length, min_new_tokens, min_p, min_tokens, model, n, no_repeat_ngram_size, num_beams,
    parallel_tool_calls, presence_penalty, reasoning, repetition_penalty, seed, stop, stop_sequences,
    stream, stream_options, suppress_tokens, temperature, text, tool_choice, tools, top_k, top_logprobs,
    top_p, typical_p]
  /generate: [add_special_tokens, bad_words_ids, begin_suppress_tokens, best_of, chat_template_kwargs,
    decoder_input_details, details, do_sample, early_stopping, encoder_no_repeat_ngram_size, encoder_repetition_penalty,
    eos_token_id, epsilon_cutoff, eta_cutoff, forced_bos_token_id, forced_eos_token_id, frequency_penalty,
    grammar, ignore_eos, inputs, length_penalty, logit_bias, max_length, max_new_tokens, max_tokens, min_length,
    min_new_tokens, min_p, min_tokens, model, n, no_repeat_ngram_size, num_beams, num_return_sequences,
    parallel_tool_calls, parameters, presence_penalty, repetition_penalty, return_full_text, seed, stop,
    stop_sequences, stream, suppress_tokens, temperature, tool_choice, tools, top_k, top_n_tokens, top_p,
    truncate, truncation, typical_p]
  /tokenize: [add_special_tokens, inputs, model]

# Each field's types, or its values after `=`. A field that was null or empty has none. * is a list's items.
replies:
  chat:
    HTTP status: 200
    id: [str]
    object: [=chat.completion]
    created: [number]
    model: [str]
    choices.*.message.role: [=assistant]
    choices.*.message.content: [str]
    choices.*.message.reasoning_content: [str]
    choices.*.message.tool_calls.*.id: [str]
    choices.*.message.tool_calls.*.type: [=function]
    choices.*.message.tool_calls.*.function.name: [str]
    choices.*.message.tool_calls.*.function.arguments: [str]
    choices.*.index: [number]
    choices.*.logprobs.content.*.token: [str]
    choices.*.logprobs.content.*.logprob: [number]
    choices.*.logprobs.content.*.bytes.*: [number]
    choices.*.logprobs.content.*.top_logprobs.*.token: [str]
    choices.*.logprobs.content.*.top_logprobs.*.logprob: [number]
    choices.*.logprobs.content.*.top_logprobs.*.bytes.*: [number]
    choices.*.finish_reason: [=tool_calls]
    usage.prompt_tokens: [number]
    usage.completion_tokens: [number]
    usage.total_tokens: [number]
    usage.prompt_tokens_details.cached_tokens: [number]
  chat stream:
    HTTP status: 200
    id: [str]
    object: [=chat.completion.chunk]
    created: [number]
    model: [str]
    choices.*.index: [number]
    choices.*.delta.role: [=assistant]
    choices.*.delta.content: [str]
    choices.*.finish_reason: [=tool_calls]
    choices.*.delta.reasoning_content: [str]
    choices.*.logprobs.content.*.token: [str]
    choices.*.logprobs.content.*.logprob: [number]
    choices.*.logprobs.content.*.bytes.*: [number]
    choices.*.logprobs.content.*.top_logprobs.*.token: [str]
    choices.*.logprobs.content.*.top_logprobs.*.logprob: [number]
    choices.*.logprobs.content.*.top_logprobs.*.bytes.*: [number]
    choices.*.delta.tool_calls.*.index: [number]
    choices.*.delta.tool_calls.*.id: [str]
    choices.*.delta.tool_calls.*.type: [=function]
    choices.*.delta.tool_calls.*.function.name: [str]
    choices.*.delta.tool_calls.*.function.arguments: [str]
    usage.prompt_tokens: [number]
    usage.completion_tokens: [number]
    usage.total_tokens: [number]
    usage.prompt_tokens_details.cached_tokens: [number]
    (plain event): ['=[DONE]']
  completion:
    HTTP status: 200
    id: [str]
    object: [=text_completion]
    created: [number]
    model: [str]
    choices.*.index: [number]
    choices.*.text: [str]
    choices.*.logprobs.tokens.*: [str]
    choices.*.logprobs.token_logprobs.*: [number]
    choices.*.logprobs.top_logprobs.*.Hm: [number]
    choices.*.logprobs.top_logprobs.*.Hello: [number]
    choices.*.logprobs.top_logprobs.*.</s>: [number]
    choices.*.logprobs.text_offset.*: [number]
    choices.*.finish_reason: [=stop]
    usage.prompt_tokens: [number]
    usage.completion_tokens: [number]
    usage.total_tokens: [number]
    usage.prompt_tokens_details.cached_tokens: [number]
  completion stream:
    HTTP status: 200
    id: [str]
    object: [=text_completion]
    created: [number]
    model: [str]
    choices.*.index: [number]
    choices.*.text: [str]
    choices.*.logprobs: []
    choices.*.finish_reason: [=stop]
    usage.prompt_tokens: [number]
    usage.completion_tokens: [number]
    usage.total_tokens: [number]
    usage.prompt_tokens_details.cached_tokens: [number]
    (plain event): ['=[DONE]']
  response:
    HTTP status: 200
    id: [str]
    object: [=response]
    created_at: [number]
    model: [str]
    instructions: []
    max_output_tokens: []
    temperature: []
    top_p: []
    tools: []
    tool_choice: [str]
    parallel_tool_calls: [bool]
    text.format.type: [=text]
    store: [bool]
    status: [=completed]
    output.*.id: [str]
    output.*.type: [=function_call, =message, =reasoning]
    output.*.summary: []
    output.*.content.*.type: [=output_text, =reasoning_text]
    output.*.content.*.text: [str]
    output.*.status: [=completed]
    output.*.role: [=assistant]
    output.*.content.*.annotations: []
    output.*.content.*.logprobs.*.token: [str]
    output.*.content.*.logprobs.*.logprob: [number]
    output.*.content.*.logprobs.*.bytes.*: [number]
    output.*.content.*.logprobs.*.top_logprobs.*.token: [str]
    output.*.content.*.logprobs.*.top_logprobs.*.logprob: [number]
    output.*.content.*.logprobs.*.top_logprobs.*.bytes.*: [number]
    output.*.call_id: [str]
    output.*.name: [str]
    output.*.arguments: [str]
    error: []
    incomplete_details: []
    usage.input_tokens: [number]
    usage.input_tokens_details.cached_tokens: [number]
    usage.input_tokens_details.cache_write_tokens: [number]
    usage.output_tokens: [number]
    usage.output_tokens_details.reasoning_tokens: [number]
    usage.total_tokens: [number]
  response stream:
    HTTP status: 200
    type: [=response.completed, =response.content_part.added, =response.content_part.done, =response.created,
      =response.function_call_arguments.delta, =response.function_call_arguments.done, =response.in_progress,
      =response.output_item.added, =response.output_item.done, =response.output_text.delta, =response.output_text.done,
      =response.reasoning_text.delta, =response.reasoning_text.done]
    sequence_number: [number]
    response.id: [str]
    response.object: [=response]
    response.created_at: [number]
    response.model: [str]
    response.instructions: []
    response.max_output_tokens: []
    response.temperature: []
    response.top_p: []
    response.tools: []
    response.tool_choice: [str]
    response.parallel_tool_calls: [bool]
    response.text.format.type: [=text]
    response.store: [bool]
    response.status: [=completed, =in_progress]
    response.error: []
    response.incomplete_details: []
    output_index: [number]
    item.id: [str]
    item.type: [=function_call, =message, =reasoning]
    item.summary: []
    item.status: [=completed, =in_progress]
    item_id: [str]
    content_index: [number]
    part.type: [=output_text, =reasoning_text]
    part.text: [str]
    delta: [str]
    text: [str]
    item.content.*.type: [=output_text, =reasoning_text]
    item.content.*.text: [str]
    item.role: [=assistant]
    part.annotations: []
    part.logprobs: []
    logprobs: []
    item.content.*.annotations: []
    item.content.*.logprobs: []
    item.call_id: [str]
    item.name: [str]
    item.arguments: [str]
    name: [str]
    arguments: [str]
    response.output.*.id: [str]
    response.output.*.type: [=function_call, =message, =reasoning]
    response.output.*.summary: []
    response.output.*.content.*.type: [=output_text, =reasoning_text]
    response.output.*.content.*.text: [str]
    response.output.*.status: [=completed]
    response.output.*.role: [=assistant]
    response.output.*.content.*.annotations: []
    response.output.*.content.*.logprobs: []
    response.output.*.call_id: [str]
    response.output.*.name: [str]
    response.output.*.arguments: [str]
    response.usage.input_tokens: [number]
    response.usage.input_tokens_details.cached_tokens: [number]
    response.usage.input_tokens_details.cache_write_tokens: [number]
    response.usage.output_tokens: [number]
    response.usage.output_tokens_details.reasoning_tokens: [number]
    response.usage.total_tokens: [number]
  generate:
    HTTP status: 200
    generated_text: [str]
    details.finish_reason: [=eos_token]
    details.generated_tokens: [number]
    details.seed: [number]
    details.prefill.*.id: [number]
    details.prefill.*.text: [str]
    details.prefill.*.logprob: [number]
    details.tokens.*.id: [number]
    details.tokens.*.text: [str]
    details.tokens.*.logprob: [number]
    details.tokens.*.special: [bool]
    details.top_tokens.*.*.id: [number]
    details.top_tokens.*.*.text: [str]
    details.top_tokens.*.*.logprob: [number]
    details.top_tokens.*.*.special: [bool]
    details.best_of_sequences.*.generated_text: [str]
    details.best_of_sequences.*.finish_reason: [=eos_token]
    details.best_of_sequences.*.generated_tokens: [number]
    details.best_of_sequences.*.seed: [number]
    details.best_of_sequences.*.prefill.*.id: [number]
    details.best_of_sequences.*.prefill.*.text: [str]
    details.best_of_sequences.*.prefill.*.logprob: [number]
    details.best_of_sequences.*.tokens.*.id: [number]
    details.best_of_sequences.*.tokens.*.text: [str]
    details.best_of_sequences.*.tokens.*.logprob: [number]
    details.best_of_sequences.*.tokens.*.special: [bool]
    details.best_of_sequences.*.top_tokens.*.*.id: [number]
    details.best_of_sequences.*.top_tokens.*.*.text: [str]
    details.best_of_sequences.*.top_tokens.*.*.logprob: [number]
    details.best_of_sequences.*.top_tokens.*.*.special: [bool]
  generate stream:
    HTTP status: 200
    index: [number]
    token.id: [number]
    token.text: [str]
    token.logprob: [number]
    token.special: [bool]
    generated_text: [str]
    top_tokens.*.id: [number]
    top_tokens.*.text: [str]
    top_tokens.*.logprob: [number]
    top_tokens.*.special: [bool]
    details.finish_reason: [=eos_token]
    details.generated_tokens: [number]
    details.seed: []
    details.input_length: [number]
  tokenize:
    HTTP status: 200
    '*.id': [number]
    '*.text': [str]
    '*.start': [number]
    '*.stop': [number]
  reply as a list:
    HTTP status: 200
    '*.generated_text': [str]
  reply as an object:
    HTTP status: 200
    generated_text: [str]
  reply as choices:
    HTTP status: 200
    prompt: [str]
    choices.*.text: [str]
    latency: [number]
  summary:
    HTTP status: 200
    '*.summary_text': [str]
  handler:
    HTTP status: 200
    label: [str]
  models:
    HTTP status: 200
    object: [=list]
    data.*.id: [str]
    data.*.object: [=model]
    data.*.created: [number]
    data.*.owned_by: [str]
    data.*.family: [str]
    data.*.default: [bool]
    data.*.state: [=ready]
    data.*.reason: []
    data.*.replicas: [number]
    data.*.has_chat_template: [bool]
    data.*.max_model_len: [number]
  model:
    HTTP status: 200
    id: [str]
    object: [=model]
    created: [number]
    owned_by: [str]
    family: [str]
    default: [bool]
    state: [=ready]
    reason: []
    replicas: [number]
    has_chat_template: [bool]
    max_model_len: [number]
  info:
    HTTP status: 200
    name: [str]
    family: [str]
    default: [bool]
    state: [=ready]
    reason: []
    replicas: [number]
    has_chat_template: [bool]
    max_model_len: [number]
    engine: [str]
    compiled: [str]
    defaults: []
    limits.body_bytes: [number]
    limits.json_depth: [number]
    limits.json_items: [number]
    limits.messages: [number]
    limits.prompts: [number]
    limits.n: [number]
    limits.beams: [number]
    limits.listed_tokens: [number]
    limits.stops: [number]
    limits.stop_characters: [number]
    limits.logprobs: [number]
    limits.schema_bytes: [number]
    limits.new_tokens: [number]
    limits.tokenize_characters: [number]
    limits.images: [number]
    limits.pixels: [number]
    limits.video_seconds: [number]
    limits.video_frames: [number]
    limits.media_bytes: [number]
    limits.download_bytes: [number]
    limits.download_seconds: [number]
    limits.wait_seconds: [number]
    limits.request_seconds: [number]
    model_id: [str]
    model_sha: []
    model_dtype: []
    model_device_type: [str]
    model_pipeline_tag: [str]
    max_concurrent_requests: [number]
    max_batch_size: [number]
    max_best_of: [number]
    max_stop_sequences: [number]
    max_client_batch_size: [number]
    max_input_tokens: [number]
    max_total_tokens: [number]
    validation_workers: [number]
    router: [str]
    version: [str]
  health:
    HTTP status: 200
    status: [=ok]
  model health:
    HTTP status: 200
    status: [=ok]
    state: [=ready]
  OpenAI error:
    HTTP status: 404
    error.message: [str]
    error.type: [=invalid_request_error]
    error.param: [str]
    error.code: [=model_not_found]
  Hugging Face error:
    HTTP status: 422
    error: [str]
    error_type: [=validation]

# * stands for a model's name.
config_keys:
  models.*.family: {default: (required), values: [causal, handler, seq2seq, vision]}
  models.*.source: {default: (required)}
  models.*.revision: {default: null}
  models.*.tokenizer: {default: null}
  models.*.trust_remote_code: {default: false}
  models.*.dtype: {default: auto, values: [auto, bfloat16, float16, float32]}
  models.*.quantize: {default: null, values: [int8]}
  models.*.processor: {default: {}}
  models.*.task: {default: text-generation, values: [summarization, text-generation, translation]}
  models.*.tool_format: {default: auto, values: [auto, deepseek, json, llama3, xml]}
  models.*.gpus: {default: null}
  models.*.cpus: {default: null}
  models.*.threads: {default: null}
  models.*.accelerator_type: {default: null}
  models.*.autoscaling.min_replicas: {default: null}
  models.*.autoscaling.initial_replicas: {default: null}
  models.*.autoscaling.max_replicas: {default: null}
  models.*.autoscaling.target_ongoing_requests: {default: null}
  models.*.autoscaling.upscale_delay_s: {default: null}
  models.*.autoscaling.downscale_delay_s: {default: null}
  models.*.autoscaling.downscale_to_zero_delay_s: {default: null}
  models.*.autoscaling.upscaling_factor: {default: null}
  models.*.autoscaling.downscaling_factor: {default: null}
  models.*.autoscaling.look_back_period_s: {default: null}
  models.*.autoscaling.metrics_interval_s: {default: null}
  models.*.autoscaling.aggregation_function: {default: null, values: [max, mean, min]}
  models.*.autoscaling.policy: {default: null}
  models.*.max_batch: {default: 32}
  models.*.max_queue: {default: 256}
  models.*.max_context: {default: null}
  models.*.step_tokens: {default: null}
  models.*.page_size: {default: null}
  models.*.cache_mb: {default: null}
  models.*.media_cache_mb: {default: 256}
  models.*.compile: {default: true}
  models.*.defaults.max_new_tokens: {default: null}
  models.*.defaults.min_new_tokens: {default: null}
  models.*.defaults.stop: {default: null}
  models.*.defaults.ignore_eos: {default: null}
  models.*.defaults.do_sample: {default: null}
  models.*.defaults.seed: {default: null}
  models.*.defaults.temperature: {default: null}
  models.*.defaults.top_k: {default: null}
  models.*.defaults.top_p: {default: null}
  models.*.defaults.min_p: {default: null}
  models.*.defaults.typical_p: {default: null}
  models.*.defaults.repetition_penalty: {default: null}
  models.*.defaults.frequency_penalty: {default: null}
  models.*.defaults.presence_penalty: {default: null}
  models.*.defaults.logit_bias: {default: null}
  models.*.defaults.max_length: {default: null}
  models.*.defaults.min_length: {default: null}
  models.*.defaults.epsilon_cutoff: {default: null}
  models.*.defaults.eta_cutoff: {default: null}
  models.*.defaults.no_repeat_ngram_size: {default: null}
  models.*.defaults.encoder_no_repeat_ngram_size: {default: null}
  models.*.defaults.encoder_repetition_penalty: {default: null}
  models.*.defaults.bad_words_ids: {default: null}
  models.*.defaults.suppress_tokens: {default: null}
  models.*.defaults.begin_suppress_tokens: {default: null}
  models.*.defaults.eos_token_id: {default: null}
  models.*.defaults.forced_bos_token_id: {default: null}
  models.*.defaults.forced_eos_token_id: {default: null}
  models.*.defaults.num_beams: {default: null}
  models.*.defaults.length_penalty: {default: null}
  models.*.defaults.early_stopping: {default: null, values: [never]}
  models.*.compat.reply: {default: list, values: [choices, list, object]}
  models.*.compat.strip: {default: false}
  models.*.compat.wrap_in_chat: {default: null}
  models.*.compat.truncate: {default: null}
  models.*.compat.truncation_side: {default: left, values: [left, right]}
  models.*.compat.cached_replies: {default: 1024}
  device: {default: auto, values: [auto, cpu, cuda]}
  default_model: {default: null}
  ingress.autoscaling.min_replicas: {default: null}
  ingress.autoscaling.initial_replicas: {default: null}
  ingress.autoscaling.max_replicas: {default: null}
  ingress.autoscaling.target_ongoing_requests: {default: null}
  ingress.autoscaling.upscale_delay_s: {default: null}
  ingress.autoscaling.downscale_delay_s: {default: null}
  ingress.autoscaling.downscale_to_zero_delay_s: {default: null}
  ingress.autoscaling.upscaling_factor: {default: null}
  ingress.autoscaling.downscaling_factor: {default: null}
  ingress.autoscaling.look_back_period_s: {default: null}
  ingress.autoscaling.metrics_interval_s: {default: null}
  ingress.autoscaling.aggregation_function: {default: null, values: [max, mean, min]}
  ingress.autoscaling.policy: {default: null}
  ingress.cors_origins: {default: []}
  images.autoscaling.min_replicas: {default: null}
  images.autoscaling.initial_replicas: {default: null}
  images.autoscaling.max_replicas: {default: null}
  images.autoscaling.target_ongoing_requests: {default: null}
  images.autoscaling.upscale_delay_s: {default: null}
  images.autoscaling.downscale_delay_s: {default: null}
  images.autoscaling.downscale_to_zero_delay_s: {default: null}
  images.autoscaling.upscaling_factor: {default: null}
  images.autoscaling.downscaling_factor: {default: null}
  images.autoscaling.look_back_period_s: {default: null}
  images.autoscaling.metrics_interval_s: {default: null}
  images.autoscaling.aggregation_function: {default: null, values: [max, mean, min]}
  images.autoscaling.policy: {default: null}
  images.cpus: {default: null}
  images.fetch_urls: {default: true}
  images.allowed_hosts: {default: []}
  images.cache_mb: {default: 256}
  limits.body_bytes: {default: 67108864}
  limits.json_depth: {default: 64}
  limits.json_items: {default: 4000000}
  limits.messages: {default: 2048}
  limits.prompts: {default: 256}
  limits.n: {default: 32}
  limits.beams: {default: 16}
  limits.listed_tokens: {default: 4096}
  limits.stops: {default: 32}
  limits.stop_characters: {default: 1024}
  limits.logprobs: {default: 20}
  limits.schema_bytes: {default: 262144}
  limits.new_tokens: {default: 32768}
  limits.tokenize_characters: {default: 1048576}
  limits.images: {default: 32}
  limits.pixels: {default: 120000000}
  limits.video_seconds: {default: 600}
  limits.video_frames: {default: 256}
  limits.media_bytes: {default: 2147483648}
  limits.download_bytes: {default: 67108864}
  limits.download_seconds: {default: 20}
  limits.wait_seconds: {default: 600}
  limits.request_seconds: {default: 1800}

# `values` is how many values a flag or an argument takes.
commands:
  init:
    argument 1: {values: +, required: true}
    -h: {values: 0, required: false}
    --help: {values: 0, required: false}
    -o: {values: 1, required: false, default: serve_config.yaml}
    --output: {values: 1, required: false, default: serve_config.yaml}
    --force: {values: 0, required: false, default: false}
    --tokenizer: {values: 1, required: false}
    --trust-remote-code: {values: 0, required: false, default: false}
  check:
    argument 1: {values: 1, required: true}
    -h: {values: 0, required: false}
    --help: {values: 0, required: false}
    --nodes: {values: 1, required: false}
    --cpus: {values: 1, required: false}
    --gpus: {values: 1, required: false}
    --accelerator-type: {values: 1, required: false}
  fetch:
    argument 1: {values: 1, required: true}
    -h: {values: 0, required: false}
    --help: {values: 0, required: false}
  -h: {values: 0, required: false}
  --help: {values: 0, required: false}
  --version: {values: 0, required: false}

scripts: [modelyard]

make_targets: [bench, bench-peers, install, lint, serve, soak, test, test-gpu, test-slow]

metric_names:
  modelyard_media_cache: {type: Counter, labels: [model, result, stage]}
  modelyard_requests: {type: Counter, labels: [model, outcome]}
  modelyard_retries: {type: Counter, labels: [model]}
  modelyard_tokens: {type: Counter, labels: [kind, model]}
  modelyard_queue_size: {type: Gauge, labels: [model]}
  modelyard_batch_size: {type: Gauge, labels: [model]}
  modelyard_pool_used_ratio: {type: Gauge, labels: [model]}
  modelyard_preprocessing_seconds: {type: Histogram, labels: [model]}
  modelyard_request_seconds: {type: Histogram, labels: [model]}
  modelyard_first_token_seconds: {type: Histogram, labels: [model]}
  modelyard_between_tokens_seconds: {type: Histogram, labels: [model]}
