# Layer sizes and schedules. A recipe's own settings override these.
tiny:  # the sample scenes
  generator: {width: 128, embedding: 64, attention: 64, guidance_width: 64, layers: 2, dropout: 0.1, feature_dropout: 0}
  judges: {width: 64, dropout: 0.1, retrieved: 10, rate: 3.0e-4}
  mle: {epochs: 8, rate: 4.0e-3, validate_every: 2}
  warmup: {epochs: 3, rate: 6.0e-3}
  rl: {epochs: 6, rate: 3.0e-4}
  checkpoint_seconds: 20
small:  # a few thousand images, on a laptop
  generator: {width: 512, embedding: 512, attention: 512, guidance_width: 256, dropout: 0.3}
  judges: {width: 256}
  mle: {epochs: 10, rate: 2.5e-3, validate_every: 2}
  warmup: {epochs: 3}
  rl: {epochs: 3, rate: 2.0e-4, temperature: 0.6, baseline: others, average: 0.99, validate_every: 0.5}
paper:  # the papers' layer sizes and epochs, for COCO on a GPU
  generator: {width: 1024, embedding: 512, attention: 512, guidance_width: 512}
  judges: {width: 512}
  mle: {epochs: 30, rate: 5.0e-4}
  warmup: {epochs: 5, rate: 5.0e-4}
  rl: {epochs: 30, rate: 5.0e-5}
  checkpoint_seconds: 600
  log_every: 50
