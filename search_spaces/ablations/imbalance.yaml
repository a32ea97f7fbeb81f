# Lyu et al.'s class ratios, and each remedy at the worst of them. train.rare_class names the class that is thinned.
common: {model.linear_probe: false}
sweep:
  train.imbalance: [1, 2, 4, 6]
class_weights at 6: {train.imbalance: 6, train.remedy: class_weights}
balanced_sampling at 6: {train.imbalance: 6, train.remedy: balanced_sampling}
focal at 6: {train.imbalance: 6, train.remedy: focal}
