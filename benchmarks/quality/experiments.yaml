# The experiments that run_experiments.py trains. experiments.py defines the fields.

# Likelihood alone
updown: {recipe: scst, meteor: true}
guided: {recipe: idgan, against: [updown], meteor: true}
guided-no-copy: {recipe: idgan-no-copy, against: [guided]}
glra: {recipe: scgan, against: [updown], meteor: true}
glra-k5: {recipe: scgan, set: [generator.view=regions, generator.neighbours=5], against: [glra-k15]}
glra-k10: {recipe: scgan, set: [generator.view=regions, generator.neighbours=10], against: [glra-k15]}
glra-k15: {recipe: scgan, set: [generator.view=regions], against: [glra]}
glra-k20: {recipe: scgan, set: [generator.view=regions, generator.neighbours=20], against: [glra-k15]}
transformer: {recipe: best, seeds: 2, against: [updown], meteor: true}

# The control. `train` always has lag 0.
scst: {recipe: scst, start: updown, seeds: 2, against: [updown], meteor: true, plot: true}
scst-lag4: {recipe: scst, start: updown, command: launch, against: [scst]}

# IDGAN
idgan: {recipe: idgan, start: guided, seeds: 2, against: [guided, scst, idgan-no-judges], meteor: true, plot: true}
idgan-no-judges:
  recipe: idgan
  start: guided
  seeds: 2
  set: [reward.classifier=0, reward.ranker=0, selector=false]

# IDGAN's Table 1, with the paper's reward weights
idgan-paper: {recipe: idgan, start: guided, set: &paper [reward.classifier=0.2], against: [idgan-no-judges]}
idgan-no-classifier: {recipe: idgan-no-classifier, start: guided, against: [idgan-paper]}
idgan-no-ranker: {recipe: idgan-no-ranker, start: guided, set: *paper, against: [idgan-paper]}
idgan-no-selector: {recipe: idgan-no-selector, start: guided, set: *paper, against: [idgan-paper]}
idgan-no-copy: {recipe: idgan-no-copy, start: guided-no-copy, set: *paper, against: [idgan-paper]}

# SC-GAN
scgan: {recipe: scgan, start: glra, seeds: 2, against: [glra, scst, glra-scst], meteor: true, plot: true}
scgan-literal: {recipe: scgan-literal, start: glra, against: [glra]}
glra-scst: {recipe: scst, start: glra, set: [generator.kind=glra], seeds: 2}

# Beyond the papers
best: {recipe: best, start: transformer, seeds: 2, against: [transformer, scst, best-cider], meteor: true, plot: true}
best-cider: {recipe: best, start: transformer, set: [reward.cider=1, reward.distinct=0, reward.coverage=0], seeds: 2}
best-no-coverage: {recipe: best, start: transformer, set: [reward.coverage=0], against: [best], meteor: true}
best-no-distinct: {recipe: best, start: transformer, set: [reward.cider=1, reward.distinct=0], against: [best]}
best-no-average: {recipe: best, start: transformer, set: [rl.average=0], against: [best]}
best-greedy: {recipe: best, start: transformer, set: [rl.baseline=greedy], against: [best]}
