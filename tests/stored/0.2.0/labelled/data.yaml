train: images/train
val: images/val
nc: 1
names: [object]
