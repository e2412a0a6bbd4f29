"""Classify Fisher's irises: learn from every other flower, and name the rest."""

from sklearn.datasets import load_iris

from nearkin import KNeighborsClassifier

flowers, species = load_iris(return_X_y=True)
model = KNeighborsClassifier().fit(flowers[::2], species[::2])
accuracy = model.score(flowers[1::2], species[1::2])
print(f"Accuracy on {len(species[1::2])} held-out irises: {accuracy:.3f}")
