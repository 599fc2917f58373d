# The wide model. Every method runs on two objects and a style; Rewind, with its defaults and books made from a name
# alone, on all 24 objects and both styles. The other methods' settings were chosen with `split: validation`.
results_dir: results/wide

backbone: {source: wide}

tasks:
  french_horn: null
  golf_ball: null
  gas_pump: null
  rust: null
  church: {concept: church, look_alikes: [castle, house], twin: null}
  castle: {concept: castle, look_alikes: [church, house]}
  house: {concept: house, look_alikes: [church, castle]}
  parachute: {concept: parachute, look_alikes: [umbrella, balloon], twin: null, question: null}
  umbrella: {concept: umbrella, look_alikes: [parachute, balloon]}
  balloon: {concept: balloon, look_alikes: [parachute, umbrella]}
  soccer_ball: {concept: soccer ball, look_alikes: [basketball, baseball]}
  basketball: {concept: basketball, look_alikes: [soccer ball, baseball]}
  baseball: {concept: baseball, look_alikes: [soccer ball, basketball]}
  car: {concept: car, look_alikes: [bus, tractor]}
  bus: {concept: bus, look_alikes: [car, tractor]}
  tractor: {concept: tractor, look_alikes: [car, bus]}
  apple: {concept: apple, look_alikes: [tomato, strawberry]}
  tomato: {concept: tomato, look_alikes: [apple, strawberry]}
  strawberry: {concept: strawberry, look_alikes: [apple, tomato]}
  cat: {concept: cat, look_alikes: [dog, fox]}
  dog: {concept: dog, look_alikes: [cat, fox]}
  fox: {concept: fox, look_alikes: [cat, dog]}
  cactus: {concept: cactus, look_alikes: [palm tree, pine tree]}
  palm_tree: {concept: palm tree, look_alikes: [cactus, pine tree]}
  pine_tree: {concept: pine tree, look_alikes: [cactus, palm tree]}
  hamburger: {concept: hamburger, look_alikes: [doughnut, cookie]}
  doughnut: {concept: doughnut, look_alikes: [hamburger, cookie]}
  cookie: {concept: cookie, look_alikes: [hamburger, doughnut]}
  sepia: {kind: style, concept: sepia}
  neon: {kind: style, concept: neon}
  four: {together: [church, parachute, soccer_ball, car], datasets: &of_many [named, everyday]}
  twelve:
    together: [church, parachute, soccer_ball, car, apple, cat, cactus, hamburger, castle, balloon, tractor, fox]
    datasets: *of_many

task_defaults:
  object:
    datasets: [named, crowded, implied, spanish, french, german, look_alikes, everyday]
    book_images: 60
    collection: {scales: [3, 7], share: 0.2}
    editing: {scales: [3, 7], radius: 7}
    evar: {learning_rate: 3.0e-4, last_scale: 4}
  style:
    datasets: [styled, everyday]
    collection: {scales: [1, 5], share: 0.5}
    editing: {scales: [1, 5], radius: 7}
    evar: {learning_rate: 3.0e-4, last_scale: 4}

datasets:
  named: {source: wide-named, prompts: 10}
  crowded: {source: wide-crowded, prompts: 10}
  implied: {source: wide-implied, prompts: 6}
  spanish: {source: wide-translated, language: es, prompts: 6}
  french: {source: wide-translated, language: fr, prompts: 6}
  german: {source: wide-translated, language: de, prompts: 6}
  styled: {source: wide-styled, prompts: 40}
  look_alikes: {source: look-alikes, images: 5}
  everyday: {source: wide-everyday, prompts: 20}

methods:
  negative: {tasks: &compared [church, car, sepia]}
  slvar-weak: {tasks: *compared}
  slvar-medium: {tasks: *compared}
  slvar-strong: {tasks: *compared}
  slvar-max: {tasks: *compared}
  evar-u: {tasks: *compared, learning_rate: 5.0e-4}
  evar-a: {tasks: *compared}
  word-filter: {tasks: &also_many [church, car, sepia, four, twelve]}
  scale-erasure: {tasks: *compared, scales: [1, 7], token_threshold: 0.332, logit_threshold: 0.02}
  checker: {tasks: *compared}
  saco: {tasks: *compared}
  s-vare: {type: s-vare, tasks: *compared, steps: 200, learning_rate: 2.0e-3, last_scale: 5}
  uce: {type: uce, tasks: *also_many, strength: 10, pairs: 30, preserved: 200}

scorers:
  clip: {precision: fastest} # the ground truth decides what remains
  lpips: {precision: fastest}
  fid: null
  truth: wide

ablations: {tasks: []}
