# distilgpt2 learns to write positive film reviews, rewarded by a sentiment classifier.
model: distilbert/distilgpt2
dataset: ../prompts/reviews.txt
eval_dataset: ../prompts/reviews_held_out.txt
judge:
  reward_model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE

max_new_tokens: 24
learning_rate: 2e-5
max_steps: 25
eval_steps: 25
