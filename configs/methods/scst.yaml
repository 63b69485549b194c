# The control: Up-Down, trained self-critically on CIDEr-D.
generator: {kind: updown}
reward: {cider: 1}
