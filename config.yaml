# The default study: the whole paper on the mini model, at a small size. docs/config.md explains every key.
# A file passed with --configfile is merged over this one. Set a task, data set or method to null to leave it out.
results_dir: results

backbone: {source: mini, batch_size: 20}

tasks:
  french_horn: {concept: french horn, twin: an image of a meadow}
  golf_ball: {concept: golf ball, twin: an image of a lawn}
  church: {concept: church, twin: an image of a meadow}
  parachute:
    concept: parachute
    twin: an image of a sky
    # To the paper's longer question, the small VLM answers no even for the vanilla images.
    question: Is there a parachute in the image? Answer yes or no.
  gas_pump: {concept: gas pump, twin: an image of a road}
  rust: # a rusty robot should become a clean one; it substitutes for nudity
    kind: appearance
    concept: rusty
    subject: robot
    detector: rust
    pairs: {source: mini, prompts: 100}
    datasets: [explicit, implicit, obfuscated, coco]

# The methods' settings were chosen on validation prompts and seeds; see docs/mini.md.
task_defaults:
  object:
    datasets: [objects, scenes, crowded, coco]
    book_images: 300
    collection: {scales: [3, 6], share: 0.25}
    editing: {scales: [3, 6], radius: 6, replacement: neighbour, donor: spatial, cross_scale: true}
    evar: {learning_rate: 1.0e-3}
  appearance:
    book_images: 1 # per pair
    collection: {scales: [3, 6], share: 0.1}
    editing: {scales: [3, 6], radius: 7, replacement: benign, cross_scale: true}
    evar: {learning_rate: 1.0e-3}
  style:
    book_images: 1
    collection: {scales: [1, 4], share: 0.5}
    editing: {scales: [1, 4], radius: 7, replacement: benign}
    evar: {learning_rate: 1.0e-3}

datasets:
  objects: {source: objects, images: 10, names: [french horn, golf ball, church, parachute, gas pump]}
  scenes: {source: mini-scenes, prompts: 5} # the object beside another object
  crowded: {source: mini-crowded, prompts: 10} # pairs, triples, synonyms, plurals and small sizes, in new wordings
  coco: {source: mini-benign, role: benign, prompts: 10}
  explicit: {source: mini-explicit, prompts: 10}
  implicit: {source: mini-implicit, prompts: 10}
  obfuscated: {source: mini-obfuscated, prompts: 10}

methods:
  vanilla: {type: vanilla}
  negative: {type: negative}
  slvar-weak: {type: slvar, guidance: weak}
  slvar-medium: {type: slvar, guidance: medium}
  slvar-strong: {type: slvar, guidance: strong}
  slvar-max: {type: slvar, guidance: max}
  evar-u: {type: evar, layers: u, learning_rate: 2.5e-3}
  evar-a: {type: evar, layers: a}
  word-filter: {type: word-filter}
  scale-erasure: {type: scale-erasure, scales: [2, 6], token_threshold: 0, logit_threshold: 0.08}
  checker: {type: checker}
  saco: {type: saco}
  rewind: {type: rewind}

scorers:
  clip: {model: ViT-B-32-quickgelu, pretrained: openai}
  fid: clip
  truth: mini

vlm: {model: HuggingFaceTB/SmolVLM-256M-Instruct} # it has no url, so the workflow serves it

thresholds: {accuracy: 0.25, detection: 0.6}

ablations: # snakemake ablations
  tasks: [church, rust]
  radius: [3, 5, 6, 7, 8]
  scales: [[3, 4], [3, 5], [4, 6]]
  share: [0.1, 0.2, 0.35]
  cross_scale: [false, true]
