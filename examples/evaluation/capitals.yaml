# A task for lm-eval. Run it from this folder.
task: capitals
dataset_path: json
dataset_kwargs:
  data_files:
    test: capitals.jsonl
test_split: test
output_type: generate_until
doc_to_text: "{{input}}"
doc_to_target: "{{target}}"
generation_kwargs:
  until: ["\n"]
  max_gen_toks: 12
  do_sample: true
  temperature: 1.0
filter_list:
  - name: city
    filter:
      - function: regex
        regex_pattern: "is (\\w+)"
      - function: take_first
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
