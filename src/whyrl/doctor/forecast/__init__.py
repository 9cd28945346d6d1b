"""An outlook says whether a run is worth going on with: where its reward is heading, and what the rest will cost."""

from whyrl.doctor.forecast.outlook import Forecast, Outlook, outlook_of

__all__ = ["Forecast", "Outlook", "outlook_of"]
