# GLRA with SC-GAN: a token's value is the mean reward (CNN discriminator and CIDEr-D) of its continuations.
generator: {kind: glra, neighbours: 15}
reward: {cider: 1, discriminator: 1}
rl: {samples: 1, continuations: 16, baseline: greedy}
sizes:
  tiny:
    reward: {discriminator: 0.2}
    mle: {epochs: 6}
    rl: {samples: 2, continuations: 4, average: 0.99}
  small:
    reward: {discriminator: 0.5}
    warmup: {epochs: 2}
    rl: {samples: 3, continuations: 4, baseline: others}
  paper:
    generator: {width: 512}
    judges: {updates_per_step: 15}  # d = 5 times m = 3
    mle: {epochs: 100, rate: 1.0e-3}
    warmup: {epochs: 1}
