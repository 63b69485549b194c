# The recommended recipe (docs/results.md): a Transformer, rewarded for CIDEr-D, distinctiveness and coverage.
generator: {kind: transformer, dropout: 0.1}
reward: {cider: 0.5, distinct: 0.5, coverage: 0.6}
rl: {baseline: others, temperature: 0.7}
sizes:
  tiny:
    mle: {rate: 2.0e-3}
    rl: {rate: 1.0e-4}
  small:
    generator: {width: 384, dropout: 0.2}
    mle: {epochs: 14, rate: 1.0e-3}
    rl: {epochs: 3, rate: 1.0e-4, samples: 12, average: 0.995}
  paper:
    generator: {width: 512, layers: 6}
    mle: {epochs: 15, rate: 3.0e-4}
    rl: {epochs: 15, rate: 2.0e-5, average: 0.999}
