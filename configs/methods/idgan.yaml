# IDGAN: Up-Down with guidance and copying, rewarded by a classifier, a ranker and CIDEr-D.
generator: {kind: updown, guidance: 5, copying: true}
reward: {cider: 1, classifier: 0.2, ranker: 1}
selector: true  # the paper's generative ranker
sizes:
  tiny:  # tuned for correct captions of the sample scenes: benchmarks/quality/scene_accuracy.py
    batch_size: 16
    # Few guidance captions: in a short run, the model copies other images' colours instead of using its features.
    generator: {embedding: 192, guidance: 2, guidance_width: 32}
    mle: {epochs: 6, rate: 5.0e-3, smoothing: 0}  # smoothing spares copied words, so it favours copying
    warmup: {epochs: 1}
    rl: {epochs: 1.5}
  small:
    reward: {classifier: 0.05}  # the paper's weight, 0.2, lowers CIDEr: see docs/results.md
