# `best` with fewer epochs, for a first run on a new corpus.
base: best
sizes:
  tiny:
    mle: {epochs: 4}
    rl: {epochs: 2}
  small:
    generator: {dropout: 0.1}
    mle: {epochs: 4, rate: 1.5e-3}
    rl: {epochs: 1, samples: 5, average: 0.99}
  paper:
    mle: {epochs: 5}
    rl: {epochs: 2}
