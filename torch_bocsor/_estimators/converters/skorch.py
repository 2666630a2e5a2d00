"""Convert a skorch net by calling its PyTorch module directly."""

import numpy as np
import torch
from scipy.special import logit
from sklearn.base import BaseEstimator
from torch import Tensor, nn

from torch_bocsor._estimators import scores
from torch_bocsor._estimators.base import ConvertedModel, ConvertFunc, EstimatorMetadata
from torch_bocsor._estimators.converters.common import get_class_name
from torch_bocsor._estimators.steps import Sequential


def get_metadata(estimator: BaseEstimator) -> EstimatorMetadata:
    classes = getattr(estimator, "classes_", None)
    if classes is None or not estimator.initialized_:
        return EstimatorMetadata()
    # A net is fitted on class indices and predicts them, whichever names `classes_` holds.
    are_integers = np.issubdtype(np.asarray(classes).dtype, np.integer)
    is_inferred = getattr(estimator, "classes", None) is None
    n_classes = max(classes) + 1 if are_integers and is_inferred else len(classes)
    return EstimatorMetadata(np.arange(n_classes))


def convert_model(model: BaseEstimator, convert: ConvertFunc) -> ConvertedModel | None:
    if model.predict_nonlinearity != "auto":
        return None
    outputs = Sequential().pipe(_call_module, model.module_)
    probabilities = outputs.pipe(scores.apply_softmax)
    criterion = getattr(model, "criterion_", None)
    takes_logits = isinstance(criterion, nn.CrossEntropyLoss | nn.BCEWithLogitsLoss)
    match get_class_name(model, "skorch"):
        case "NeuralNetRegressor" if not takes_logits:
            return scores.wrap_predictions(outputs)
        case "NeuralNetClassifier" if isinstance(criterion, nn.CrossEntropyLoss):
            return ConvertedModel(outputs, "logits").add_predict_proba(probabilities)
        case "NeuralNetClassifier" if isinstance(criterion, nn.NLLLoss):
            return scores.wrap_probabilities(outputs)  # skorch applies the logarithm in its loss.
        case "NeuralNetBinaryClassifier" if isinstance(criterion, nn.BCEWithLogitsLoss):
            margin = outputs.pipe(torch.sub, float(logit(model.threshold)))
            margins = margin.pipe(scores.expand_binary_scores)
            return ConvertedModel(margins).add_predict_proba(probabilities)
    return None


def _call_module(x: Tensor, module: nn.Module) -> Tensor:
    if module.training:
        module.eval()  # The net's `predict` does the same.
    outputs = module(x)
    return (outputs[0] if isinstance(outputs, tuple) else outputs).reshape(len(x), -1)
