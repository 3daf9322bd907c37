# SmolLM2-135M-Instruct learns, with LoRA, to answer briefly, on topic, and stop.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: {path: ../prompts/questions.txt, chat: true}
eval_dataset: {path: ../prompts/questions_held_out.txt, chat: true}
judge:
  rewards:
    relevance: cross-encoder/ms-marco-MiniLM-L6-v2
    shortness: odpo_kit.recipes:_shortness
  weights: {shortness: 0.1}
lora: {r: 16, lora_alpha: 32, target_modules: all-linear}

max_new_tokens: 64
beta: 0.2
missing_eos_penalty: 1.0
learning_rate: 5e-4
max_steps: 16
eval_steps: 16
