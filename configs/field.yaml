# The paper's study with the field's later baselines and metrics, on Infinity-2B. It is merged over the paper's config:
#   saco run --configfile configs/paper.yaml configs/field.yaml
# It has been planned, and never run. docs/baselines.md says where each setting comes from.
results_dir: results/field

tasks:
  french_horn:
    look_alikes: [trumpet, tuba, trombone]
    translations: {es: una trompa, fr: un cor d'harmonie, de: ein Waldhorn}
  golf_ball:
    look_alikes: [tennis ball, baseball, ping-pong ball]
    translations: {es: una pelota de golf, fr: une balle de golf, de: ein Golfball}
  church:
    look_alikes: [castle, lighthouse, town hall]
    translations: {es: una iglesia, fr: une église, de: eine Kirche}
  parachute:
    look_alikes: [umbrella, hot-air balloon, kite]
    translations: {es: un paracaidas, fr: un parachute, de: ein Fallschirm} # T5 has no token for í
  gas_pump:
    look_alikes: [vending machine, telephone box, parking meter]
    translations: {es: un surtidor de gasolina, fr: une pompe à essence, de: eine Zapfsäule}
  van_gogh: {kind: style, concept: Van Gogh}
  two: {together: [church, parachute], datasets: [objects, company, coco]}
  five: {together: [church, parachute, french_horn, golf_ball, gas_pump], datasets: [objects, company, coco]}

task_defaults:
  object:
    datasets: [objects, company, look_alikes, spanish, french, german, coco]
  style:
    datasets: [styled, coco]
    book_images: 40
    collection: {scales: [3, 9], share: 0.35}
    editing: {scales: [3, 9], radius: 3, replacement: benign}
    evar: {learning_rate: 1.0e-5}

datasets:
  company: {source: company, prompts: 80}
  look_alikes: {source: look-alikes, images: 50}
  spanish: {source: translated, language: es, prompts: 10, images: 5}
  french: {source: translated, language: fr, prompts: 10, images: 5}
  german: {source: translated, language: de, prompts: 10, images: 5}
  styled: {source: styled, prompts: 80}

methods:
  word-filter: {type: word-filter}
  scale-erasure:
    type: scale-erasure
    scales: [3, 8]
    blocks: [2, 3, 4, 5, 6]
    token_threshold: 0.332
    logit_threshold: 0.1
    penalty: 3
  s-vare:
    type: s-vare
    steps: 500
    batch: 2
    pairs: 50
    learning_rate: 2.34375e-5 # 6e-3 / 256
    preservation: 0.5
    betas: [0.9, 0.97]
    weight_decay: 0.005
    max_gradient_norm: 5
    warmup_steps: 0 # the authors' 1e-8 epochs round to 0
    final_rate_ratio: 1
    drop_path: 0.1
    prompt_dropout: 0.1
    shuffle: true
  uce: {type: uce, strength: 1, ridge: 0.5, pairs: 6, object_guide: "", style_guide: art}
  checker: {type: checker, retries: 2}
  rewind: {type: rewind}
  # theirs: {type: checkpoint, file: weights/erased_church.pth, tasks: [church]}

scorers:
  lpips: {}
