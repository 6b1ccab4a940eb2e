openapi: 3.1.0
info:
  title: Warmline
  version: "1"
  description: >-
    A gateway in front of vLLM that speaks OpenAI's Chat, Completions and Responses APIs and Anthropic's Messages API,
    and passes on vLLM's routes for embeddings, reranking, scoring, classifying and tokenizing.
    The schemas name what the gateway itself reads. Other fields go to the engine as they were written,
    and the engine may refuse a request that fits them.
security: [{bearer: []}, {apiKey: []}, {}]

paths:
  /v1/chat/completions:
    post:
      operationId: createChatCompletion
      summary: Continue a chat
      parameters: &call
        - {name: x-warmline-policy, in: header, description: A policy for this call., schema: {type: string, examples: [agent]}}
        - {name: x-warmline-priority, in: header, schema: {type: string, enum: [interactive, batch]}}
        - {name: x-session-id, in: header, description: Names the conversation., schema: {type: string}}
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/ChatRequest"}}}}
      responses: &completion
        "200":
          description: "The answer. With `stream`, events that end with `[DONE]` or with an error."
          headers: &answered
            x-request-id: {description: The call's id in the log and the ledger., schema: {type: string}}
            x-warmline-conversation: {description: The conversation's name., schema: {type: string}}
            x-warmline-replica: {description: The replica that answered., schema: {type: string}}
            x-warmline-policy: {description: The policy that applied., schema: {type: string}}
            x-warmline-edits: {description: "What was changed in the prompt, or `none`.", schema: {type: string}}
            x-warmline-miss: {description: Why the call missed the cache., schema: {type: string}}
            x-warmline-orphaned-result: {description: A tool result whose call is missing., schema: {type: string}}
            x-warmline-guard: {description: The guard that tripped., schema: {type: string}}
            x-warmline-ignored: {description: Hints that had no effect., schema: {type: string}}
          content:
            application/json: {schema: {$ref: "#/components/schemas/Completion"}}
            text/event-stream: {}
        default: &error {$ref: "#/components/responses/Error"}
  /v1/completions:
    post:
      operationId: createCompletion
      summary: Continue a raw prompt, which is never edited
      parameters: *call
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/CompletionRequest"}}}}
      responses: *completion

  /v1/responses:
    post:
      operationId: createResponse
      summary: Make a response
      parameters: *call
      requestBody: &responseRequest
        {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/ResponseRequest"}}}}
      responses:
        "200":
          description: The response, or with `stream` its events.
          headers: *answered
          content:
            application/json: &response {schema: {$ref: "#/components/schemas/Response"}}
            text/event-stream: {}
          links:
            retrieve: {operationId: getResponse, parameters: &made {response_id: "$response.body#/id"}}
            items: {operationId: listInputItems, parameters: *made}
            delete: {operationId: deleteResponse, parameters: *made}
        default: *error
  /v1/responses/input_tokens:
    post:
      operationId: countResponseTokens
      summary: Count a prompt, before caps and cuts
      requestBody: *responseRequest
      responses: {"200": &count {$ref: "#/components/responses/Count"}, default: *error}
  /v1/responses/{response_id}:
    parameters: &stored [{name: response_id, in: path, required: true, schema: {type: string}}]
    get:
      operationId: getResponse
      summary: Read a stored response
      responses: {"200": {description: The response., content: {application/json: *response}}, default: *error}
    delete:
      operationId: deleteResponse
      summary: Delete a stored response
      responses: &object {"200": {description: Done., content: {application/json: {schema: {type: object}}}}, default: *error}
  /v1/responses/{response_id}/input_items:
    parameters: *stored
    get:
      operationId: listInputItems
      summary: List a stored response's input
      parameters:
        - {name: after, in: query, description: An item's id., schema: {type: string}}
        - {name: order, in: query, schema: {type: string, enum: [asc, desc]}}
        - &limit {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 100}}
      responses: &list
        "200":
          description: A list.
          content:
            application/json:
              schema:
                type: object
                required: [object, data]
                properties: {object: {const: list}, data: {type: array, items: {type: object, required: [id]}}}
        default: *error
  /v1/responses/{response_id}/cancel:
    parameters: *stored
    post: {operationId: cancelResponse, summary: "Always refused: close the call's connection", responses: {default: *error}}
  /v1/responses/compact:
    post: {operationId: compactResponse, summary: "Always refused: policies cut long histories", responses: {default: *error}}

  /v1/messages:
    post:
      operationId: createMessage
      summary: Make a message
      parameters: *call
      requestBody:
        required: true
        content: {application/json: {schema: {allOf: [{$ref: "#/components/schemas/MessageRequest"}, {required: [max_tokens]}]}}}
      responses:
        "200":
          description: The message, or with `stream` its events.
          headers: *answered
          content:
            application/json: {schema: {$ref: "#/components/schemas/Message"}}
            text/event-stream: {}
        default: &anthropicError {$ref: "#/components/responses/AnthropicError"}
  /v1/messages/count_tokens:
    post:
      operationId: countMessageTokens
      summary: Count a prompt, before caps and cuts
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/MessageRequest"}}}}
      responses: {"200": *count, default: *anthropicError}

  /v1/embeddings:
    post:
      operationId: createEmbeddings
      summary: Embed inputs, in OpenAI's format
      requestBody: &inputs {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/InputsRequest"}}}}
      responses: &passedOn
        "200":
          description: The server's own answer.
          headers:
            x-request-id: {description: The call's id in the log and the ledger., schema: {type: string}}
            x-warmline-replica: {description: The replica that answered., schema: {type: string}}
            metadata: {description: "The shapes and the usage, for `encoding_format: bytes`.", schema: {type: string}}
          content:
            application/json: {schema: {type: object}}
            application/octet-stream: {}
        default: *error
  /v2/embed:
    post:
      operationId: embed
      summary: Embed inputs, in Cohere's format
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/EmbedRequest"}}}}
      responses: *passedOn
  /v1/rerank:
    post:
      <<: &rerank
        summary: Rank documents for a query, in the format of Jina and Cohere
        requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/RerankRequest"}}}}
        responses: *passedOn
      operationId: rerankV1
  /v2/rerank: {post: {<<: *rerank, operationId: rerankV2}}
  /rerank: {post: {<<: *rerank, operationId: rerank}}
  /score:
    post:
      <<: &score
        summary: Score pairs of texts
        requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/ScoreRequest"}}}}
        responses: *passedOn
      operationId: score
  /v1/score: {post: {<<: *score, operationId: scoreV1}}
  /classify:
    post: {operationId: classify, summary: Classify inputs, requestBody: *inputs, responses: *passedOn}
  /pooling:
    post: {operationId: pool, summary: A pooling model's raw outputs, requestBody: *inputs, responses: *passedOn}
  /tokenize:
    post:
      operationId: tokenize
      summary: The token ids of a prompt or of messages, with no policy applied
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/TokenizeRequest"}}}}
      responses: *passedOn
  /detokenize:
    post:
      operationId: detokenize
      summary: The text of token ids
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/DetokenizeRequest"}}}}
      responses: *passedOn

  /v1/models:
    get: {operationId: listModels, summary: The models that the caller may use, responses: *list}
  /v1/models/{name}:
    get:
      operationId: getModel
      summary: One model, with its context length in `max_model_len` and, where they are known, its `tasks`
      parameters: [{name: name, in: path, required: true, description: It may hold slashes., schema: {type: string}}]
      responses: *object

  /v1/usage:
    get:
      operationId: ownUsage
      summary: The usage and the budgets of the key's own tenant
      parameters:
        - {name: by, in: query, description: "What to group by, as in /admin/usage.", schema: {type: string, default: day}}
        - {name: since, in: query, description: The first day in UTC., schema: {$ref: "#/components/schemas/Day"}}
        - {name: until, in: query, description: The last day in UTC., schema: {$ref: "#/components/schemas/Day"}}
        - {name: model, in: query, schema: {type: string}}
      responses:
        "200":
          description: The ledger's sums. The parameters do not apply to `budgets`.
          content:
            application/json:
              schema:
                type: object
                required: [scope, by, total, groups, budgets]
                additionalProperties: false
                properties:
                  scope: {type: object, required: [tenant, model, since, until]}
                  by: {type: string}
                  total: &sums {type: object, required: [calls, input_tokens, cached_tokens, output_tokens, gpu_s, cost]}
                  groups: {type: array, items: *sums}
                  budgets: &budgets {type: array, items: {$ref: "#/components/schemas/Budget"}}
        default: *error

  /health:
    get: {operationId: health, summary: Whether the process runs, security: [], responses: *object}
  /ready:
    get:
      operationId: ready
      summary: Whether a model can be served
      security: []
      parameters: [{name: of, in: query, description: Leave hosted models out., schema: {type: string, enum: [replicas]}}]
      responses:
        "200": {description: Ready., content: &readiness {application/json: {schema: {type: object, required: [ready, replicas_up]}}}}
        "503": {description: Not ready., content: *readiness}
        default: *error
  /openapi.json:
    get: {operationId: describe, summary: This description, responses: *object}
  /metrics:
    get:
      operationId: metrics
      summary: Prometheus metrics, for an admin key
      responses: {"200": {description: The metrics., content: {text/plain: {}, application/openmetrics-text: {}}}, default: *error}

  /admin/usage:
    get:
      operationId: usage
      summary: Tokens and prefill time. Like all under /admin, it needs an admin key
      parameters:
        - &tenant {name: tenant, in: query, schema: {type: string}}
        - &model {name: model, in: query, schema: {type: string}}
        - &since {name: since, in: query, description: The first day in UTC., schema: {$ref: "#/components/schemas/Day"}}
        - &until {name: until, in: query, description: The last day in UTC., schema: {$ref: "#/components/schemas/Day"}}
        - {name: by, in: query, description: "Any of tenant, key, model, day, month and cause, with commas between.", schema: {type: string, default: tenant}}
        - {name: gpu_hour_price, in: query, description: In place of the prices that were in force., schema: {type: number, minimum: 0}}
        - *limit
      responses: *object
  /admin/budgets:
    get:
      operationId: budgets
      summary: Every tenant's budgets, each with its `tenant`
      responses:
        "200":
          description: The budgets.
          content: {application/json: {schema: {type: object, required: [budgets], properties: {budgets: *budgets}}}}
        default: *error
  /admin/series:
    get:
      operationId: series
      summary: Usage over time
      parameters: [*tenant, *model, *since, *until, {name: step, in: query, schema: {type: string, enum: [hour, day]}}]
      responses: *object
  /admin/misses:
    get:
      operationId: misses
      summary: Cache misses by cause and place
      parameters: [*tenant, *model, *since, *until, *limit]
      responses: *object
  /admin/conversations:
    get:
      operationId: conversations
      summary: Conversations with their sums
      parameters: [*tenant, *model, *since, *until, *limit, {name: order, in: query, schema: {type: string, enum: [recent, heaviest]}}]
      responses: *object
  /admin/replica-usage:
    get: {operationId: replicaUsage, summary: Each replica's last hour, responses: *object}
  /admin/explain:
    get:
      operationId: explain
      summary: One conversation, call by call
      parameters: [&conversation {name: conversation, in: query, required: true, schema: {type: string}}, *tenant, *limit]
      responses: *object
  /admin/transcript:
    get:
      operationId: transcript
      summary: The text of one conversation or of all, if transcripts are on
      parameters: [{name: conversation, in: query, schema: {type: string}}, *tenant]
      responses: {"200": {description: A chat request on each line., content: {application/x-ndjson: {}}}, default: *error}
  /admin/fleet:
    get: {operationId: fleet, summary: The replicas' load, responses: *object}
  /admin/replicas:
    get: {operationId: listReplicas, summary: The replicas and their states, responses: *object}
  /admin/replicas/add:
    post:
      operationId: addReplica
      summary: Add a replica
      requestBody: &change
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [url]
              properties:
                url: {type: string, format: uri}
                replica_api_key: {type: string, description: "To add one, the gateway's own if it has one."}
      responses: *object
  /admin/replicas/cordon:
    post: {operationId: cordonReplica, summary: Give a replica no new call, requestBody: *change, responses: *object}
  /admin/replicas/uncordon:
    post: {operationId: uncordonReplica, summary: Give a replica calls again, requestBody: *change, responses: *object}
  /admin/replicas/remove:
    post: {operationId: removeReplica, summary: Remove a replica, requestBody: *change, responses: *object}

components:
  securitySchemes:
    bearer: {type: http, scheme: bearer, description: Needed once the operator has made any key.}
    apiKey: {type: apiKey, in: header, name: x-api-key}

  responses:
    Count:
      description: The prompt's size.
      content:
        application/json: {schema: {type: object, required: [input_tokens], properties: {input_tokens: &int {type: integer}}}}
    Error:
      description: "A refusal or a failure. Under /v1/models it has Anthropic's shape if `anthropic-version` was sent."
      content:
        application/json:
          schema:
            type: object
            required: [error]
            properties:
              error:
                type: object
                required: [message, type, code]
                properties: {message: &text {type: string}, type: *text, param: &maybeText {type: [string, "null"]}, code: *maybeText}
    AnthropicError:
      description: A refusal or a failure.
      content:
        application/json:
          schema:
            type: object
            required: [type, error]
            properties:
              type: {const: error}
              request_id: *maybeText
              error: {type: object, required: [type, message, code], properties: {type: *text, message: *text, code: *maybeText}}

  schemas:
    Model: {type: string, minLength: 1, maxLength: 1024, description: An id from /v1/models.}
    Budget:
      type: object
      required: [budget, limit, used, left, resets]
      properties:
        budget: {enum: [tokens_per_day, tokens_per_month, gpu_seconds_per_day, gpu_seconds_per_month]}
        limit: {type: number}
        used: {type: number, description: "In this day or month, in UTC. Calls in progress are not yet in it."}
        left: {type: number, minimum: 0}
        resets: {type: string, format: date-time}
    Day: {type: string, pattern: "^([0-9]{1,5}d|[0-9]{4}-[0-9]{2}-[0-9]{2})$", examples: ["2027-01-31", 7d]}

    ChatRequest:
      type: object
      required: [model, messages]
      properties:
        <<: &generation
          model: &modelName {$ref: "#/components/schemas/Model"}
          stream: &flag {type: [boolean, "null"]}
          stream_options: {type: [object, "null"], properties: {include_usage: *flag, continuous_usage_stats: *flag}}
          n: {type: [integer, "null"], minimum: 1, maximum: 128}
          temperature: &temperature {type: [number, "null"], minimum: 0}
          cache_salt: *maybeText
          service_tier: &tier {type: [string, "null"], description: "`flex` waits behind interactive calls."}
          prompt_cache_key: &cacheKey {type: [string, "null"], description: Names the conversation.}
          prompt_cache_options: &cacheOptions {type: [object, "null"], properties: {comparison_response_id: *maybeText}}
        messages: {type: array, minItems: 1, maxItems: 50000, items: {$ref: "#/components/schemas/ChatMessage"}}
        tools:
          type: [array, "null"]
          maxItems: 5000
          items:
            type: object
            required: [function]
            properties:
              type: {const: function}
              function: {type: object, required: [name], properties: {name: *text, description: *maybeText, parameters: &any {type: object}}}
        tool_choice: {type: [string, object, "null"]}
        max_tokens: &length {type: [integer, "null"], minimum: 1}
        max_completion_tokens: *length
        truncation: &truncation {enum: [auto, disabled, null], description: "`disabled` turns cuts and caps off. Responses needs `auto` for a cut under the default policy."}
      examples: [{model: my-model, messages: [{role: user, content: Hello}]}]
    ChatMessage:
      type: object
      required: [role]
      properties:
        role: {enum: [system, developer, user, assistant, tool, function]}
        content:
          type: [string, array, "null"]
          items: {type: object, required: [type], properties: {type: {type: string, examples: [text, image_url]}, text: *text, image_url: *any}}
        name: *maybeText
        reasoning: *maybeText
        tool_call_id: *maybeText
        tool_calls:
          type: [array, "null"]
          items:
            type: object
            required: [function]
            properties:
              id: *maybeText
              function: {type: object, required: [name], properties: {name: *text, arguments: {type: [string, object, "null"]}}}
    CompletionRequest:
      type: object
      required: [model, prompt]
      properties:
        <<: *generation
        prompt: {type: [string, array], minLength: 1, minItems: 1, items: {type: [string, integer, array]}}
        max_tokens: {type: [integer, "null"], minimum: 0}
      examples: [{model: my-model, prompt: Once upon a time}]
    Completion:
      type: object
      description: The engine's own answer.
      required: [choices]
      properties: {id: *text, model: *text, choices: &objects {type: array, items: *any}, usage: {type: [object, "null"]}}

    InputsRequest:
      type: object
      required: [model]
      properties:
        <<: &pooled
          model: *modelName
          truncate_prompt_tokens: {type: [integer, "null"], minimum: -1, description: Cuts each input to this length. -1 is the context.}
          request_id: {type: [string, "null"], maxLength: 256}
          cache_salt: *maybeText
        input: {type: [string, array], description: "A text, at most 2,048 of them, or token ids."}
        messages: &entries {type: array, maxItems: 2048}
        add_special_tokens: {type: [boolean, "null"], description: It must be false for token ids at /v1/embeddings.}
      examples: [{model: my-embedder, input: [A harbour, A port]}]
    EmbedRequest:
      type: object
      required: [model]
      properties: {model: *modelName, texts: *entries, images: *entries, inputs: *entries}
      examples: [{model: my-embedder, texts: [A harbour]}]
    RerankRequest:
      type: object
      required: [model, query, documents]
      properties:
        <<: *pooled
        query: {type: [string, object]}
        documents: &oneOrMore {type: [string, object, array], maxItems: 2048}
        top_n: *int
      examples: [{model: my-reranker, query: harbour, documents: [A port, A field]}]
    ScoreRequest:
      type: object
      required: [model]
      properties: {<<: *pooled, queries: *oneOrMore, documents: *oneOrMore}
      examples: [{model: my-reranker, queries: harbour, documents: [A port, A field]}]
    TokenizeRequest:
      type: object
      required: [model]
      properties: {model: *modelName, prompt: *text, messages: {type: array, items: {$ref: "#/components/schemas/ChatMessage"}}}
      examples: [{model: my-model, prompt: A harbour}]
    DetokenizeRequest:
      type: object
      required: [model, tokens]
      properties: {model: *modelName, tokens: {type: array, items: *int}}
      examples: [{model: my-model, tokens: [49, 3568]}]

    ResponseRequest:
      type: object
      required: [model]
      anyOf: [{required: [input]}, {required: [previous_response_id]}]
      properties:
        model: *modelName
        input: {type: [string, array, "null"], maxItems: 50000, items: {$ref: "#/components/schemas/Item"}}
        instructions: *maybeText
        previous_response_id: *maybeText
        store: *flag
        stream: *flag
        max_output_tokens: *length
        temperature: *temperature
        tools: {type: [array, "null"], maxItems: 5000, items: {$ref: "#/components/schemas/ResponseTool"}}
        tool_choice: {anyOf: [{enum: [auto, required, none, null]}, {type: object, required: [type]}]}
        parallel_tool_calls: *flag
        text:
          type: [object, "null"]
          properties:
            verbosity: *maybeText
            format: {type: [object, "null"], properties: {type: {enum: [text, json_object, json_schema]}, name: *text, schema: *any}}
        reasoning: {type: [object, "null"], properties: {effort: *maybeText}}
        include: &texts {type: [array, "null"], items: *text}
        metadata: {type: [object, "null"], additionalProperties: *text}
        truncation: *truncation
        service_tier: *tier
        prompt_cache_key: *cacheKey
        prompt_cache_options: *cacheOptions
      examples: [{model: my-model, input: Hello}]
    ResponseTool:
      type: object
      required: [type, name]
      properties:
        type: {enum: [function, custom, namespace]}
        name: *text
        description: *maybeText
        parameters: {type: [object, "null"]}
        strict: *flag
        tools: *objects
    Item:
      type: object
      anyOf:
        - required: [role, content]
          properties:
            type: {const: message}
            role: {enum: [user, assistant, system, developer]}
            content: &parts
              type: [string, array]
              items:
                type: object
                required: [type]
                properties: {type: {enum: [input_text, output_text, text, refusal, input_image]}, text: *maybeText, image_url: *maybeText}
        - required: [type, call_id, name]
          properties: {type: {enum: [function_call, custom_tool_call]}, call_id: *text, name: *text, arguments: *text, input: *text}
        - required: [type, call_id, output]
          properties: {type: {enum: [function_call_output, custom_tool_call_output]}, call_id: *text, output: *parts}
        - required: [type]
          properties:
            type: {const: reasoning}
            content: &thoughts {type: [array, "null"], items: {type: object, required: [text], properties: {text: *text}}}
            summary: *thoughts
            encrypted_content: *maybeText
        - required: [id]
          properties: {type: {const: item_reference}, id: *text}
    Response:
      type: object
      required: [id, object, status, model, output, usage]
      properties:
        id: *text
        object: {const: response}
        status: {enum: [completed, incomplete]}
        model: *text
        output: *objects
        usage: &usage {type: object, required: [input_tokens, output_tokens], properties: {input_tokens: *int, output_tokens: *int}}

    MessageRequest:
      type: object
      required: [model, messages]
      properties:
        model: *modelName
        max_tokens: *length
        system: {type: [string, array, "null"], items: &block {$ref: "#/components/schemas/Block"}}
        messages:
          type: array
          minItems: 1
          maxItems: 50000
          items:
            type: object
            required: [role]
            properties: {role: {enum: [user, assistant, system]}, content: {type: [string, array], items: *block}}
        stream: *flag
        temperature: *temperature
        stop_sequences: *texts
        tools:
          type: [array, "null"]
          maxItems: 5000
          items: {type: object, required: [name, input_schema], properties: {name: *text, description: *maybeText, input_schema: *any}}
        tool_choice: {type: [object, "null"], required: [type], properties: {type: {enum: [auto, any, none, tool]}, name: *maybeText}}
        thinking: {type: [object, "null"], required: [type], properties: {type: {enum: [enabled, adaptive, between_tools, disabled]}}}
        output_config: {type: [object, "null"], properties: {effort: *maybeText, format: {type: [object, "null"]}}}
        service_tier: *tier
      examples: [{model: my-model, max_tokens: 100, messages: [{role: user, content: Hello}]}]
    Block:
      type: object
      required: [type]
      anyOf:
        - {required: [text], properties: {type: {const: text}, text: *text}}
        - required: [source]
          properties:
            type: {enum: [image, document]}
            source:
              type: object
              required: [type]
              properties: {type: {enum: [base64, url, text, content]}, media_type: *text, data: *text, url: *text}
        - {required: [id, name, input], properties: {type: {const: tool_use}, id: *text, name: *text, input: *any}}
        - required: [tool_use_id]
          properties: {type: {const: tool_result}, tool_use_id: *text, content: {type: [string, array, "null"]}, is_error: *flag}
        - {required: [thinking], properties: {type: {const: thinking}, thinking: *text, signature: *maybeText}}
        - {properties: {type: {enum: [redacted_thinking, search_result, tool_reference]}}}
    Message:
      type: object
      required: [id, type, role, model, content, stop_reason, usage]
      properties:
        id: *text
        type: {const: message}
        role: {const: assistant}
        model: *text
        content: *objects
        stop_reason: {enum: [end_turn, max_tokens, model_context_window_exceeded, refusal, tool_use, stop_sequence]}
        usage: *usage
