from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC


def build_pipeline(config):
    return make_pipeline(
        StandardScaler(), PCA(config["component_count"]), SVC(C=config["C"], kernel=config["kernel"])
    )
