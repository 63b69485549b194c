# SC-GAN as published: the discriminator has no image input and is the only reward.
base: scgan
reward: {cider: 0, discriminator: 1}
judges: {sees_image: false}
rl: {baseline: greedy}
